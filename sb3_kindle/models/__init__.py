"""The networks. The core knows no env's spaces; the adapters stand between it and one env."""
