"""What may make a conversion silently wrong: unread settings, missing tensors, damage."""
