"""From a network to text: sessions, sampling and chat."""
