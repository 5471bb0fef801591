import sys
from pathlib import Path

from pooldeck.supervisor.folder import AttemptFolder
from pooldeck.supervisor.supervise import Supervisor

Supervisor(AttemptFolder(Path(sys.argv[1]))).run()
