from .classification.data import Data as Data
from .classification.model import Model as Model
from .classification.task import classifier as classifier
from .commands.add import add as add
from .commands.confirm import confirm as confirm
from .commands.debug import debug as debug
from .commands.resume import resume as resume
from .commands.retrain import retrain as retrain
from .commands.run import run as run
from .errors import InputError as InputError
from .errors import SweepError as SweepError
from .export.loading import load as load
from .integrations.lightning import LightningCallback as LightningCallback
from .integrations.transformers import TransformersCallback as TransformersCallback
from .reporting.summary import Summary as Summary
from .reporting.summary import show as show
from .space.parameters import Choice as Choice
from .space.parameters import Float as Float
from .space.parameters import Int as Int
from .tasks.context import TrialContext as TrialContext
from .tasks.task import ByDevice as ByDevice
from .tasks.task import Task as Task
from .tasks.task import task as task
from .tasks.trial import Trial as Trial

IS_LABSWEEP: bool
