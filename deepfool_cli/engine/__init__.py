"""The attack: tensors in, tensors out, in grey levels from 0 to 255. Start at methods/paper.py and loop.py."""
