"""A plain softmax of few queries over a long cache, as a kernel of ours."""
