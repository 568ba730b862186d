from .averaging import average_models as average_models
from .calibrators import clipping_range as clipping_range
from .card import model_card as model_card
from .files import load_model as load_model, save_model as save_model
from .hashing import weights_hash as weights_hash
from .header import read_record as read_record
from .metadata import (
    DevicePlacement as DevicePlacement,
    MemoryRequirement as MemoryRequirement,
    ModalitySpec as ModalitySpec,
    ModelMetadata as ModelMetadata,
    PerformanceBenchmark as PerformanceBenchmark,
    ShardingInfo as ShardingInfo,
)
from .origin import (
    BaseModelInfo as BaseModelInfo,
    Citation as Citation,
    ComplianceInfo as ComplianceInfo,
    DatasetInfo as DatasetInfo,
    ModelLineage as ModelLineage,
    ModelProvenance as ModelProvenance,
    ModificationRecord as ModificationRecord,
    QualityCheckpoint as QualityCheckpoint,
    ReproducibilityInfo as ReproducibilityInfo,
    TrainingConfig as TrainingConfig,
    TrainingEnvironment as TrainingEnvironment,
    TrainingMetrics as TrainingMetrics,
)
from .quantise import quantise_model as quantise_model
from .record import ModelRecord as ModelRecord
from .tensors import (
    CalibrationInfo as CalibrationInfo,
    ModelQuantizationInfo as ModelQuantizationInfo,
    QuantizationErrorMetrics as QuantizationErrorMetrics,
    TensorInfo as TensorInfo,
    TensorQuantizationInfo as TensorQuantizationInfo,
    TensorStatistics as TensorStatistics,
)
