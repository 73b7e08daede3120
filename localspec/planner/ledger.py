"""The ledger: what drafting has really gained over plain decoding, and how much more it may risk."""

RISK = 0.023  # of a request's plain time: the most that drafting may lose before it has shown a gain
HORIZON = 32  # tokens that a reply is assumed to have left. One that ends sooner has risked their share too.
_GAIN_MEMORY = 0.96  # kept each round: the speed is that of the last 25 or so, which follows the text
_SAVING_MEMORY = 256  # tokens: a few replies
# While rounds draft nothing, planning takes at most this share of the time: the others are not planned at
# all. A pause is no longer than a share of the empty run so far, so that a passage to copy is soon noticed.
_IDLE_SHARE, _PAUSE_SHARE, _LONGEST_PAUSE = 0.004, 0.25, 16


class Ledger:
    """It counts passes by the cost model and not by the clock, so that a stall is not blamed on drafting.

    saving: the share of plain time that drafting is known to save. That much more may be risked.
    """

    def __init__(self, pass_seconds: float, saving: float) -> None:
        self.saving = self._saving_at_start = saving
        self.rounds = 0
        self.planning = 0.0  # the usual seconds of a round's search and learning
        self._plain = self._spent = pass_seconds  # for recent tokens: plainly, and as it went
        self._balance = 0.0  # seconds, since the last request began
        self._empty = self._pause = 0  # rounds: that drafted nothing; that are not to be planned

    def begin(self) -> None:
        self._balance, self._saving_at_start, self._empty, self._pause = 0.0, self.saving, 0, 0

    @property
    def gain(self) -> float:
        """The recent speed over that of plain decoding, and never less than 1."""
        return max(self._plain / self._spent, 1.0)

    @property
    def paused(self) -> bool:
        return self._pause > 0

    def allowance(self, remaining: int, token_seconds: float) -> float:
        """The seconds that may be spent now and all be lost."""
        return self._balance + (RISK + self._saving_at_start) * min(remaining, HORIZON) * token_seconds

    def enter(self, plain: float, spent: float) -> None:
        """Work that took `spent` seconds, and would have taken `plain` without drafting."""
        self._balance += (1 + RISK) * plain - spent

    def end_round(self, tokens: int, plain: float, spent: float) -> None:
        self.rounds += 1
        self.enter(plain, spent)
        self._plain, self._spent = _GAIN_MEMORY * self._plain + plain, _GAIN_MEMORY * self._spent + spent
        # A round that is not planned is `plain` too, so a saving fades unless it is earned again.
        self.saving = max(
            self.saving + ((1 - spent / plain) - self.saving) * min(tokens / _SAVING_MEMORY, 1.0), 0.0
        )
        self._pause = max(self._pause - 1, 0)

    def note_planning(self, seconds: float, pass_seconds: float, drafted: bool) -> None:
        """After `end_round`, if the round was planned."""
        usual = self.planning
        self.planning += (min(seconds, 3 * usual or pass_seconds / 20) - usual) / (8 if usual else 1)
        self._empty = 0 if drafted else self._empty + 1
        wanted = self.planning / (_IDLE_SHARE * pass_seconds)
        self._pause = int(min(wanted, _PAUSE_SHARE * self._empty, _LONGEST_PAUSE))
