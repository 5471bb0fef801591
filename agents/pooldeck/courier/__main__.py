import sys
from pathlib import Path

from pooldeck.courier.parcel import Parcel
from pooldeck.courier.rounds import Courier

Courier(Parcel(Path(sys.argv[-2])), int(sys.argv[-1])).run()
