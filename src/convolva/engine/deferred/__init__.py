"""Runs a module's own Python, and defers the operations that have kernels until a value is needed.

session.py      hears every call into PyTorch, and decides whether it is recorded, or has to wait for a flush
pending.py      the calls that are recorded and have not run; a flush runs them as one program
placeholder.py  the tensors that stand for their results meanwhile, and then become them
cuts.py         a flush in parts, where a result that the module has kept may be asked for its gradient
memo.py         the tree of the sequences of calls that have been met, with their graphs and programs
matching.py     what a new call adds to that tree
shortcuts.py    a call without the module's Python, where that is all PyTorch's or ours and came to one program
guards.py       the test that nothing has changed which that Python could read
"""
