"""Train a small classifier once for each learning rate, side by side, and keep the best.

python sweep.py run --rates '[0.3, 0.03]'
python sweep.py run --with pool
"""

from metaflow import FlowSpec, JSONType, Parameter, card, current, retry, step
from metaflow.cards import Table

import pooldeck


def spirals(seed, points=600):
    """Two arms that wind around each other, which no straight line separates."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(points) % 2
    radius = torch.rand(points, generator=generator)
    angle = 8 * radius + torch.pi * labels + 0.25 * torch.randn(points, generator=generator)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels


class SweepFlow(FlowSpec):
    rates = Parameter("rates", type=JSONType, default="[0.3, 0.03, 0.003, 0.0003]")
    epochs = Parameter("epochs", default=400)

    @step
    def start(self):
        self.training, self.held_out = spirals(seed=0), spirals(seed=1)
        self.next(self.train, foreach="rates")

    @retry(times=1, minutes_between_retries=0)
    @step
    def train(self):
        """One model, with one learning rate."""
        import torch
        from torch import nn

        torch.manual_seed(0)
        torch.set_num_threads(1)
        self.rate, tracked = self.input, pooldeck.init()
        model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))
        optimizer = torch.optim.Adam(model.parameters(), lr=self.rate)
        (inputs, labels), (unseen, answers) = self.training, self.held_out
        for epoch in range(self.epochs):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
            self.accuracy = (model(unseen).argmax(dim=1) == answers).float().mean().item()
            tracked.log({"loss": loss, "accuracy": self.accuracy}, step=epoch)
        self.weights = model.state_dict()
        self.next(self.choose)

    @card(type="blank", id="ranking")
    @step
    def choose(self, trials):
        ranked = sorted(trials, key=lambda trial: trial.accuracy, reverse=True)
        rows = [[str(trial.rate), f"{trial.accuracy:.1%}"] for trial in ranked]
        current.card["ranking"].append(Table(rows, headers=["Learning rate", "Held-out accuracy"]))
        self.rate, self.accuracy, self.weights = ranked[0].rate, ranked[0].accuracy, ranked[0].weights
        self.next(self.end)

    @step
    def end(self):
        print(f"The best learning rate is {self.rate}, with an accuracy of {self.accuracy:.1%}.")


if __name__ == "__main__":
    SweepFlow()
