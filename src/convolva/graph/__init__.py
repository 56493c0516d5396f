"""A network as a list of operations.

`nodes` is the graph, and `ops` the table of what runs on the kernels. `fuse`, `costs` and `serialise` work on those as
plain data. Only what makes a graph from a module imports torch: `trace`, with `recorder`, `recognise`, `rules`,
`side_effects` and `torch_internals`.
"""
