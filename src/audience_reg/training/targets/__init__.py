"""From who shared what to the table of targets: audiences, the vectors of users, and the encoders."""
