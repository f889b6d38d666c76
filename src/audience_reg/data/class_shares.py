from audience_reg.data.probabilities import Measured as Measured
