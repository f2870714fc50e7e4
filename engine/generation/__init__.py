"""From a network to text: sessions, chat templates and the scheduler."""
