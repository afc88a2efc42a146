"""What every part needs: settings, errors, metrics, health, background tasks and time."""
