interaction:
  - class_name: shop.customer.CustomerInteraction
    config: {patience: 2}
