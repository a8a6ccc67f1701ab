"""Checkpoints: the workspace before and after a run, and how to take the run back.

In <state>/checkpoints:

version      of everything here
lock         shared by whoever reads or adds content, and exclusive while unused content is removed
runs/ID      one run's record, which names its two snapshots
blobs/       file content, folder listings and snapshots, each named by its hash
cache/       for each workspace, what the latest scan saw
size         roughly how many bytes the blobs take
"""
