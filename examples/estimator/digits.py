"""Trains a small network on handwritten digits: here, or with `--pool NAME` on any pool.

It needs torch and scikit-learn, whose copy of the UCI digits (E. Alpaydin and C. Kaynak) is the data.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

from pooldeck.orca import init_orca_context, stop_orca_context
from pooldeck.orca.learn.metrics import Accuracy
from pooldeck.orca.learn.pytorch import Estimator
from pooldeck.orca.learn.trigger import EveryEpoch


class Digits(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten())
        self.classes = nn.Linear(32 * 4 * 4, 10)

    def forward(self, images):
        return self.classes(self.features(images.unsqueeze(1) / 16))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pool")
parser.add_argument("--nodes", type=int, default=1)
parser.add_argument("--gpus", type=int, help="on each node")
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()

digits = load_digits()
training = digits.images[:1500], digits.target[:1500]
held_out = digits.images[1500:], digits.target[1500:]
torch.manual_seed(0)
model = Digits()

init_orca_context(pool=args.pool, num_nodes=args.nodes, gpus=args.gpus)
estimator = Estimator.from_torch(model, torch.optim.Adam(model.parameters(), 3e-3), nn.CrossEntropyLoss(), [Accuracy()])
estimator.fit(training, args.epochs, batch_size=50, validation_data=held_out, checkpoint_trigger=EveryEpoch())
print("Guessed", estimator.predict(held_out[0][:12]).argmax(1).tolist())
print("Written", held_out[1][:12].tolist())
stop_orca_context()
