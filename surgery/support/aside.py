from pathlib import Path


def aside(path: Path) -> Path:
    """A free name beside `path`, under which to keep what would otherwise be replaced."""
    names = (path.with_name(f"{path.name}.{number}.old") for number in range(1, 10_000))
    return next(name for name in names if not name.exists())
