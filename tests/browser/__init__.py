"""Tests in a real JupyterLab. It is a package so that fixtures can last just as long as it does."""
