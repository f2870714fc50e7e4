"""What a real shell makes of a printed command."""

import os
import subprocess


def words_in_a_shell(line, shell="sh"):
    printed = subprocess.run([shell, "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True).stdout
    return [os.fsdecode(word) for word in printed.split(b"\0")[:-1]]
