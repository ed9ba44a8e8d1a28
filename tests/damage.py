"""Damage that leaves a file's size as it was."""


def flip_byte(file):
    """Change one bit in the middle of `file`."""
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
