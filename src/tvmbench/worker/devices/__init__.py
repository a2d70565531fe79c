"""Runs a program that was compiled for another device."""
