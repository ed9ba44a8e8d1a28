"""Estimates of a job's memory, communication and time, made from the model's shapes without running the job."""
