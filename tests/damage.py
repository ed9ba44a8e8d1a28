"""Damage that leaves a file's size as it was."""


def flip_byte(file, index=None):
    """Change one bit of the byte at `index`, by default in the middle of `file`."""
    data = bytearray(file.read_bytes())
    data[len(data) // 2 if index is None else index] ^= 1
    file.write_bytes(data)
