"""The learner: it packs episodes into token trees, computes a loss and its gradient on them, and updates the weights.

`learner.py` has the interface. `single_device.py` implements it in this process, and `sharded.py` on a cluster, with
one `Rank` in each worker. A rank leaves the layout of the model to a back end, whose protocol is in `backend.py`.
"""
