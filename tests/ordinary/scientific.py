import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

frame = pd.DataFrame({"shop": list("abab"), "units": np.arange(4), "day": pd.date_range("2026-01-01", periods=4)})
print(frame.groupby("shop")["units"].sum(), np.linalg.det(np.eye(200)))
frame.to_csv("frame.csv")
frame.plot(x="day", y="units", title="Régions").figure.savefig("plot.png")
plt.close()
