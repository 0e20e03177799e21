"""Can the verdict be trusted?"""
