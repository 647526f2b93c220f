"""The way in. attach_server.py gives a job its segment, live_jobs.py hands that to the polling
threads (native/drain.h), and they append its frames to the logs in store/."""
