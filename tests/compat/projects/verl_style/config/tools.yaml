tools:
  - class_name: shop.tools.StockTool
    config: {type: native, unit: "${oc.env:SHOP_UNIT,boxes}"}
    tool_schema:
      type: function
      function:
        name: stock
        description: Count what is in stock.
        parameters:
          type: object
          properties:
            item: {type: string, description: The item.}
          required: [item]
