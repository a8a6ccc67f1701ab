"""Snapshots of a sandbox's files: their stored form, taking them, and putting them back.

What a sandbox has changed in an image's root becomes one more layer. Its scratch folders and its stage go
into a pack, from which they are written out again, so they stay plain folders and need no overlay.
"""
