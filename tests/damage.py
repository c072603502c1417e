"""Damages files as disks and copies do."""

import os


def flip(path, bit):
    with path.open("r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, bit // 8)
        os.pwrite(file.fileno(), bytes([byte ^ 1 << bit % 8]), bit // 8)


def damage(folder, chance):
    """Change one of the folder's files at a random place. Return it, and what it held."""
    path = chance.choice(sorted(folder.iterdir()))
    original = path.read_bytes()
    while path.exists() and path.read_bytes() == original:
        place = chance.randrange(len(original))
        match chance.choice(["flip", "flip", "flip", "zero", "zero", "cut", "remove"]):
            case "flip":
                flip(path, 8 * place + chance.randrange(8))
            case "zero":
                zeros = bytes(min(chance.choice([16, 512, 4096]), len(original) - place))
                path.write_bytes(original[:place] + zeros + original[place + len(zeros) :])
            case "cut":
                path.write_bytes(original[:place])
            case "remove":
                path.unlink()
    return path, original
