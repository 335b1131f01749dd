"""Rules that hold in any graph, a kernel's body included."""
