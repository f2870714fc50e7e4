"""The NumPy back end: what each operation computes, written to be read. The other back ends are tested against it."""
