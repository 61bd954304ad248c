import os
import signal
import subprocess
import sys

print(subprocess.check_output("echo b a | tr ' ' '\\n' | sort | awk '{print $1 NR}' > /dev/stdout", shell=True))
print(subprocess.check_output([sys.executable, "-c", "import sys; print(sys.flags.no_site, sys.prefix)"]))
print(os.system("exit 3") >> 8, sys.flags.no_site, flush=True)
group = subprocess.Popen(["sleep", "30"], start_new_session=True)
os.killpg(group.pid, signal.SIGTERM)
print(group.wait())
try:
    subprocess.run(["sleep", "30"], timeout=0.05)
except subprocess.TimeoutExpired as error:
    print(type(error).__name__)
