"""Token mixers: the half of a block in which tokens see each other. One file each."""
