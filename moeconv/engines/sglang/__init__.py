"""SGLang. facts.py is for planning; the other files run inside the server."""
