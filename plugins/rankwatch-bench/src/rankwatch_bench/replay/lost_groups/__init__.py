"""Finding the group of each call that has lost it, and the sender of each receive from any rank.

A call pairs only with equal calls of its group's other members. Counting those says how many ran on each group, and
their order among the other calls says which. The ranks that take part in one call are its match: for a
message, a sender and a receiver.
"""
