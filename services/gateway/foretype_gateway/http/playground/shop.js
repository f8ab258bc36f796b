// What a made-up kitchen shop sells. The search box sends it as `guided_choice`, so the server needs no list of its own.
"use strict";

const SAMPLE_SHOP = `
  Apron, linen | Apron for children | Baking tray | Baking paper | Bamboo steamer | Bread knife | Bread bin
  Butter dish | Café au lait bowl | Cafetière | Cake tin | Can opener | Cast iron pan | Cheese grater | Chef's knife
  Chopping board | Coffee grinder | Coffee filters | Colander | Corkscrew | Crème brûlée torch | Crêpe pan
  Dish rack | Dutch oven | Éclair tin | Egg cups | Espresso cups | Espresso maker | Fish slice | Frying pan
  Garlic press | Gratin dish | Herb scissors | Ice cream scoop | Ice cube tray | Jam jars | Juicer | Kettle
  Kitchen scales | Knife block | Knife sharpener | Ladle | Lemon squeezer | Lunch box | Measuring cups
  Measuring spoons | Milk frother | Mixing bowl | Mortar and pestle | Muffin tin | Napkins | Nutcracker
  Oil bottle | Oven gloves | Oven thermometer | Paella pan | Pasta machine | Pâté terrine | Pepper mill | Pizza stone
  Potato masher | Quiche dish | Rice cooker | Rolling pin | Salad bowl | Salad spinner | Salt cellar | Saucepan
  Sauté pan | Soufflé dish | Spatula | Tea towels | Teapot | Toaster | Tongs | Utensil jar | Vegetable peeler
  Waffle iron | Whisk | Wine glasses | Wok | Wooden spoons | Yoghurt maker | Zester`
  .trim()
  .split(/\s*[|\n]\s*/);
