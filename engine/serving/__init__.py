"""Chat with tools, in the terminal and over HTTP."""
