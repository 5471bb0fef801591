"""A script with the steps of Orca's quickstart and no `__main__` guard. scikit-learn's digits stand in for MNIST."""

SCRIPT = """
    import sys

    import torch
    import torch.nn.functional as F
    from sklearn.datasets import load_digits
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset, random_split

    from pooldeck.orca import init_orca_context, stop_orca_context
    from pooldeck.orca.learn.metrics import Accuracy
    from pooldeck.orca.learn.pytorch import Estimator
    from pooldeck.orca.learn.trigger import EveryEpoch

    if sys.argv[1] == "k8s":
        init_orca_context(cluster_mode="k8s", num_nodes=2)
    else:
        init_orca_context(cores=1, memory="2g")

    class LeNet(nn.Module):
        def __init__(self):
            super().__init__()
            first, second = ((nn.Conv2d(*widths, 5), nn.ReLU(), nn.MaxPool2d(2)) for widths in ((1, 20), (20, 50)))
            dense = nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)
            self.layers = nn.Sequential(*first, *second, *dense)

        def forward(self, images):
            return F.log_softmax(self.layers(images), 1)

    torch.manual_seed(0)
    digits = load_digits()
    images = F.interpolate(torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, 28, mode="bilinear")
    train, test = random_split(TensorDataset((images - 0.3) / 0.3, torch.tensor(digits.target)), [1400, 397])
    train, test = DataLoader(train, batch_size=64, shuffle=True), DataLoader(test, batch_size=64)

    model = LeNet()
    adam = torch.optim.Adam(model.parameters(), 0.001)
    est = Estimator.from_torch(model=model, optimizer=adam, loss=nn.NLLLoss(), metrics=[Accuracy()])
    est.fit(data=train, epochs=5, validation_data=test, checkpoint_trigger=EveryEpoch())
    print("run", est.run_id)
    result = est.evaluate(data=test)
    for r in result:
        print(str(r))
    here = sum((model(x).argmax(1) == y).sum().item() for x, y in test) / 397
    assert abs(result["Accuracy"] - here) < 1e-9 and here > 0.95, (result, here)
    stop_orca_context()
"""
