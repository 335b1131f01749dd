"""The kernel of a fusion: what it may hold, its body, its tile, and the emitters that write it."""
