"""Prints this folder."""

from pathlib import Path

if __name__ == "__main__":  # nnU-Net imports every file here.
    print(Path(__file__).parent)
