"""What a sandbox starts from: images, the results of set-up, and snapshots. All are stacks of layers."""
