"""MERGED"""
