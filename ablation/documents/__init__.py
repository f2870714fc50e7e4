"""What the commands write and reports read: each document's type, and the words that both must agree on."""
