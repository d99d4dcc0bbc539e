"""What the tests share: back ends, seeded inputs and their references, and a base class."""
