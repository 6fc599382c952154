"""`StateSpace`, and its Kalman filter and smoother."""
