"""`strop view`: a page of curves and episodes. It only reads run folders."""
