"""Reading a launch command, and writing it again for an output."""
