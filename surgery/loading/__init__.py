"""What each runtime makes of a header. The engine's rules are stated here alone: it loads what `admit` accepts."""

from surgery.loading.engine import Admission, admit, check_architecture
from surgery.loading.keys import Refusal

__all__ = ["Admission", "Refusal", "admit", "check_architecture"]
