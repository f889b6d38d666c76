"""The audience paper's way, `freeze_user_encoder=False`: a user encoder that is trained beside the classifier."""

from audience_reg.training.joint.training import JointTraining
