"""`Vecchia`: its search for neighbours, its sparse factor, and its predictions."""
