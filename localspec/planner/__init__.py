"""The planner: what to draft in each round, for the most tokens per second.

The objective is a round's expected surplus, in tokens:

    sum(reach of each drafted token) - speed * (seconds of extra rows + seconds of costly guesses)

A token's `reach` is the chance that it and the drafted tokens before it are all accepted. `speed`, the recent
tokens per second, turns a time into a `price` in tokens, so a surplus is what raises the speed. The empty
draft, which is plain decoding, scores 0.

`search` maximises this greedily, and `asking` gets it the drafters' guesses. `calibration` supplies the
chances and `costs` the seconds. `budget` weighs a costly guess before it is known, and `ledger` bounds what
wrong estimates can lose. `learned` and `tuning` keep what was learned between runs.
"""
