from . import losses as losses
from .data import Corpus as Corpus
from .data import make_splits as make_splits
from .data import select_audiences as select_audiences
from .errors import InputError as InputError
from .graph import FollowGraph as FollowGraph
from .graph import UNESClassifier as UNESClassifier
from .graph import UserGraphEncoder as UserGraphEncoder
from .models import CNNConfig as CNNConfig
from .models import CNNForSequenceClassification as CNNForSequenceClassification
from .models import HANConfig as HANConfig
from .models import HANForSequenceClassification as HANForSequenceClassification
from .models import NgramsConfig as NgramsConfig
from .models import NgramsForSequenceClassification as NgramsForSequenceClassification
from .models import PooledTransformerConfig as PooledTransformerConfig
from .models import PooledTransformerForSequenceClassification as PooledTransformerForSequenceClassification
from .study.compare import compare as compare
from .study.fit import train as train
from .study.label import label as label
from .study.predict import predict as predict
from .study.setups import Run as Run
from .training.arguments import AudienceTrainingArguments as AudienceTrainingArguments
from .training.collator import AudienceCollator as AudienceCollator
from .training.teacher import AudienceTeacher as AudienceTeacher
from .training.teacher import teach as teach
from .training.trainer import AudienceTrainer as AudienceTrainer

__version__: str
