"""How fast does this machine square a matrix? The answer grows on a live card.

python squaring.py run                        # here
python squaring.py run --with pool:gpu=1      # on a GPU of some pool
"""

import time

from metaflow import FlowSpec, Parameter, card, current, step
from metaflow.cards import Markdown, ProgressBar
from metaflow.profilers import gpu_profile

import pooldeck


class SquaringFlow(FlowSpec):
    dim = Parameter("dim", default=2048, help="The matrix has this many rows and columns.")
    seconds = Parameter("seconds", default=30.0)

    @gpu_profile()
    @card(type="blank", id="speed")
    @step
    def start(self):
        """Square one matrix until the time is up."""
        import torch

        device = "cuda" if torch.cuda.is_available() else "cpu"
        matrix = torch.rand(self.dim, self.dim, device=device)
        headline, bar = Markdown("# Warming up"), ProgressBar(max=self.seconds, label=f"On the {device}", unit=" s")
        current.card["speed"].extend([headline, bar])
        tracked, count, started = pooldeck.init(), 0, time.monotonic()
        while (elapsed := time.monotonic() - started) < self.seconds:
            # Reading a value back waits for the GPU, which would otherwise only queue the work.
            (matrix @ matrix)[0, 0].item()
            count += 1
            self.rate = count / (time.monotonic() - started)
            tracked.log({"squarings_per_second": self.rate})
            headline.update(f"# {self.rate:,.1f} squarings per second")
            bar.update(round(elapsed, 1))
            current.card["speed"].refresh()
        bar.update(self.seconds)
        self.next(self.end)

    @step
    def end(self):
        print(f"{self.rate:,.1f} squarings per second")


if __name__ == "__main__":
    SquaringFlow()
